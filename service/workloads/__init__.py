"""The apiservers' pods, and each way in which a config reaches them. No I/O."""
