"""Lists and watches, the narrow caches that they fill, and which event wakes which key."""
