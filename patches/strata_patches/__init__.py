"""Every monkeypatch of vLLM or Triton, one per file. Importing a file changes nothing."""
