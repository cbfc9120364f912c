"""Newton steps for an exact GP of any size, on whichever solver its plan has chosen."""
