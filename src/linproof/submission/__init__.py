"""`linproof submit`: the figures that the TOP500 and the Green500 ask for, from a run and its power logs."""
