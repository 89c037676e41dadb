"""Whether a server's logprobs and perplexity are llama.cpp's."""
