"""One model for all the steps of a binary or numeric forecast, from each entity's series of past windows."""
