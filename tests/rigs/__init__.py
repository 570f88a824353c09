"""Test rigs that neither `planekeeper demo` nor `planekeeper sandbox` needs."""
