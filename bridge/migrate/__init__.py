"""Moves clients' SSE entries to the bridge, and off it again.

clients       where each client keeps its entries, and how it spells them; `search` finds their files
entries       what one entry connects to, and what it becomes; `wrappers` for those that run a proxy
restrictions  a client's other settings, which may turn an entry off or forbid a new URL
proxies       whether a client would reach the bridge through a proxy
probe         asks a server which transport it speaks
bridge_file   the user's bridge.toml; `endpoints` recognises the URLs that it serves
plan          decides for each entry
moving        the plan, and --write; `leaving` is --undo and --finish, `journal` their memory, `output` their words
files         reads and replaces a file; `jsonc_edit` and `toml` edit its text, and `trees` has places in it
"""
