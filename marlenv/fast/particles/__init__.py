"""The world that the MPE twins share."""
