"""One file for each family of models. Each is found by being here."""
