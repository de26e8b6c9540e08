"""Where the work runs: learners in one process or in several, searches on every core, and sampling on Ray."""
