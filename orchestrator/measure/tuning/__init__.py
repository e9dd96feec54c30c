"""What a trial or a bisection aims at, how two set-ups are told apart, and what is concluded."""
