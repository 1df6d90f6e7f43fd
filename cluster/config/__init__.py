"""Defines the configuration file and reads it.

Start with `schema.Config`, which is the whole file. Its larger sections are defined in `models`, `booking`, `gateway`
and `cluster`, on the base class in `section`. `file` loads the YAML and says where it is wrong, and `engines` is the
table in which engines are registered.
"""
