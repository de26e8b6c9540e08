"""Long matches of rock-paper-scissors, with the bots of the RoShamBo competitions held out."""
