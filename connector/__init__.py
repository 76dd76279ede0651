"""The client's side of kvshm, as the library and as an inference engine use it.

`library` and `engine` are the two ways in. Both store and load through `transfers`, over a `link`
that keeps a session open. Only `vllm/` knows of vLLM.
"""
