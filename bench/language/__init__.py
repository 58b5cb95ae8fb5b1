"""Language models: generation beside llama.cpp, start-up and overhead beside Inductor, and the fusions."""
