"""gRPC, which reads its settings as it loads. Import it from here."""

import os

# It would write its own lines into our logs, and hook every fork.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

__all__ = ["grpc"]
