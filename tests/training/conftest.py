from tests.support.training_site import fitting_site, set_clock, training_site

__all__ = ["fitting_site", "set_clock", "training_site"]
