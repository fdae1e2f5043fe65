"""Apache Spark, as an engine and as a catalog of tables. Importing any of it needs the spark extra."""

from suture.extras import require

require("pyspark", "spark", "Spark")
