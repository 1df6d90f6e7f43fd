"""Defines the configuration file and reads it.

Start with `schema`, which defines the whole file as `Config`. The largest section is apart, in `models`, and both build
on the base class in `section`. `file` loads the YAML and says where it is wrong, and `engines` is the table in which
engines are registered.
"""
