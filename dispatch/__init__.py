"""Starting and waking turns' workflows, and all else that follows a commit."""
