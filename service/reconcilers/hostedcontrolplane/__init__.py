"""The HostedControlPlane front end of the rotation engine, and the observer for planes that others rotate."""

from service.reconcilers.hostedcontrolplane.reconciler import register
from service.rotation.hypershift.wishes import Images

__all__ = ["Images", "register"]
