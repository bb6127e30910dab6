"""The ping API, which receives reports over HTTP."""
