"""One study for each question: its tables, its figures and its claims."""
