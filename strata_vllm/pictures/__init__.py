"""Pictures, from a request's bytes to rows of the prompt. vLLM's worker only ever sees a model of text."""
