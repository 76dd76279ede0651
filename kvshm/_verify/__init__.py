"""The work behind `kvshm verify`.

Each route gets a server and an engine of its own (child.py). The engine answers the same prompts by
recomputing, from vLLM's own cache and from kvshm (trials.py). What came of that is then judged
(findings.py).
"""
