// Keeps the browser's address in step with the `query` that address.py holds.
export default {
  template: "<span hidden></span>",
  props: { query: String, visits: Number },
  mounted() {
    this.written = this.visits;
    this.search = location.search;
    // A page is drawn from its address, so Back and Forward only have to load it again.
    addEventListener("popstate", () => location.search !== this.search && location.reload());
    this.$watch(() => [this.query, this.visits].join(), this.write);
  },
  methods: {
    write() {
      const address = location.pathname + (this.query && `?${this.query}`);
      history[this.visits > this.written ? "pushState" : "replaceState"](null, "", address);
      this.written = this.visits;
      this.search = location.search;
    },
  },
};
