"""Prints what happens in a run. It names keys, and shows nothing that is in one or in a Secret."""

from tests.oracle import claims, configs, values

_SHOWN = ("secrets", "configmaps", "cronjobs.batch", "widgets.example.com")
_CONDITIONS = ("Ready", "Verified", "Escrowed", "Stalled")


class Trace:
    def __init__(self, world):
        self._world, self._last = world, {}

    def say(self, text):
        minutes, seconds = divmod(int(self._world.time), 60)
        print(f"{minutes:3}:{seconds:02}  {text}", flush=True)

    def looked(self):
        """Only what has changed."""
        plane = self._world.plane
        stored = {f"{v.resource}={values.label(v.data)}" for v in plane.guest.data() if v.resource in _SHOWN}
        lines = {
            "status": _status(plane),
            "loaded": "; ".join(sorted({_keys(pod.process.config) for pod in plane.pods if pod.process})),
            "stored": " ".join(sorted(stored - {f"{resource}=plaintext" for resource in _SHOWN[1:]})),
        }
        for name, line in lines.items():
            if line != self._last.get(name):
                self.say(f"    {name}: {line or 'nothing'}")
        self._last = lines


def _status(plane):
    true = [each for each in _CONDITIONS if claims.is_true(plane.policy, each)]
    reasons = sorted({each["reason"] for each in plane.status.get("blockers", ())})
    return " ".join([plane.status.get("phase", "no phase"), *true, *reasons]) if plane.policy else "no policy"


def _keys(config):
    sections = configs.sections(config)
    return " ".join(f"{','.join(names)}={list(keys)}" for names, keys in sections) or "no config"
