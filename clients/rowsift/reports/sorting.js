// A heading becomes a button, so that the keyboard reaches it. Without scripts, the tables stay in their ranked order.
for (const table of document.querySelectorAll("table")) {
  const headings = [...table.tHead.rows[0].cells];
  const rows = [...table.tBodies[0].rows];
  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    const key = (row) => {
      const cell = row.cells[column];
      return heading.classList.contains("words") ? cell.textContent.trim() : parseFloat(cell.dataset.value);
    };
    const absent = (row) => key(row) === "" || Number.isNaN(key(row));
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    button.addEventListener("click", () => {
      const now = heading.getAttribute("aria-sort");
      const ascending = now ? now === "descending" : !heading.classList.contains("higher");
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      const present = rows.filter((row) => !absent(row));
      present.sort((a, b) => (ascending ? 1 : -1) * compare(key(a), key(b)));
      table.tBodies[0].append(...present, ...rows.filter(absent));
    });
  });
}
