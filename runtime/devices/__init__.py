"""Where arrays live and how programs are compiled: CPUs, accelerators and several hosts.

It imports nothing else of the runtime.
"""
