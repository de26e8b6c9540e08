"""From rollouts to new weights: credit, the loss, the warm-up, the Learner and its populations."""
