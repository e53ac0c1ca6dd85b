"""The public functions. `gradsmith` exports them; these modules are private."""
