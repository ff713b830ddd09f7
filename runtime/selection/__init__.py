"""`offrl.select`: trains a shortlist, ranks it, and judges the winner on episodes that nothing has touched."""
