"""The HostedControlPlane front end of the rotation engine, and the observer for planes that others rotate."""

from service.hypershift.wishes import Images
from service.reconcilers.hostedcontrolplane.reconciler import register

__all__ = ["Images", "register"]
