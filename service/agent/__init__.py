"""The node agent, which keeps the config file of a static pod."""
