"""Making drafts from a repeat in the text, and accepting drafts."""
