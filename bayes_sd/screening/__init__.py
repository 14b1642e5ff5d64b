"""Before any fit: which runs are steady, and which contradict their hardware or each other."""
