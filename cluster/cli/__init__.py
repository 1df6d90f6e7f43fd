"""The slotbook command."""
