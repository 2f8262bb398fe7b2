"""The coherence gate, which tells a server that makes sense from one that only answers."""
