"""Record, match, replay: a module's own code, turned into a straight line of calls for as long as that is right."""
