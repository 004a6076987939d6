"""Starting the agents as the pods of an Indexed Job, through kubectl."""
