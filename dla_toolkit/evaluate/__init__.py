"""`evaluate`: a loadable beside the float model, by the task's own measure."""
