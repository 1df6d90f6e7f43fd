"""This feature records which devices exist and which are out of service, and shows them to the operator."""
