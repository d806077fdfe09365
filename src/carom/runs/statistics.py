"""The import path of the statistics that the manual shows."""

from carom.statistics import bootstrap_p as bootstrap_p
from carom.statistics import paired_difference as paired_difference
from carom.statistics import wilson as wilson
