"""`engine batch`: OpenAI's batch files, and the answering of one into the other."""
