"""The cosine of character 2- and 3-grams, fitted for each domain: tfidf.py CODES.csv CONCEPT.csv.gz OUT"""

import csv
import gzip
import sys
from collections import defaultdict

if __name__ == "__main__":
    from sklearn.feature_extraction.text import TfidfVectorizer

    labels, concepts = defaultdict(dict), defaultdict(list)
    with open(sys.argv[1], encoding="utf-8") as file:
        for row in csv.DictReader(file):
            labels[row["domain_id"]][row["source_code"]] = row["source_name"]
    with gzip.open(sys.argv[2], "rt", encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            concepts[row["domain_id"]].append((row["concept_id"], row["concept_name"]))
    with open(sys.argv[3], "w", encoding="utf-8", newline="") as file:
        output = csv.writer(file)
        output.writerow(("source_code", "domain_id", "rank", "concept_id"))
        for domain, names in labels.items():
            grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3))
            by_gram = grams.fit_transform(name for _, name in concepts[domain]).T.tocsr()
            for code, label in zip(names, grams.transform(names.values()), strict=True):
                best = (-(label @ by_gram).toarray()[0]).argsort(kind="stable")[:10]
                output.writerows((code, domain, rank, concepts[domain][n][0]) for rank, n in enumerate(best, 1))
