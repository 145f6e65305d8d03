"""The steps of applying a plan that modules and exported programs share."""
