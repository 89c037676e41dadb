"""The three chat APIs: what each allows that vLLM does not take, and the errors that its clients look for."""
