"""A trained policy or reward, in the user's units: how it acts, is saved, and is rebuilt.

Of the runtime it imports only `devices` and `storage`.
"""
