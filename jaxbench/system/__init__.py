"""Wrap operating system services: directories, files, the clock, devices and process cleanup."""
