"""Measurements other than wall time: device time, memory, roofline ceilings and GPU health."""
