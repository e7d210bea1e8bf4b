"""One call on one run folder: lock it, compare the plan with what is there, feed the executor, conclude."""
