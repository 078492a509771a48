"""twistflow, sbi and BayesFlow behind one interface."""
