"""Who plays whom, in which seat and with which seeds, and how opponents and learners change as training goes on."""
