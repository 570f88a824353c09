"""What is asked of a guest and done in it: attestation, the canary and the sweep. It decides nothing."""
