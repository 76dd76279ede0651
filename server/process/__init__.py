"""The server as a process: its options, its log, its signals, and how it starts and stops."""
